"""Rendering and linting, which need no Gramine."""

import tomllib

import pytest

from enclave.runtime import gramine
from inspection_enclave.memory import room_in_bytes
from sentinel_core.errors import InputError
from sentinel_core.limits import GIB
from sentinel_host.gramine.lint import require_secure
from sentinel_host.gramine.template import BuildSettings, render_manifest


def rendered(runtime="gramine-sgx", version=1, memory_gib=4, inspection=False):
    settings = BuildSettings(
        inspection=inspection, runtime=runtime, version=version, memory_gib=memory_gib
    )
    return render_manifest(settings, "ab" * 32)


@pytest.fixture
def lint(sentinel, tmp_path):
    def lint(manifest):
        (tmp_path / "enclave.manifest").write_text(manifest)
        code, fields = sentinel("enclave", "lint", tmp_path)
        assert code == ("message" in fields)
        return fields.get("message")

    return lint


def test_the_production_manifest_passes(lint):
    assert lint(rendered()) is None


def test_only_the_inspection_enclave_gets_scratch_space_and_only_in_memory(lint):
    manifest = rendered(inspection=True)
    assert lint(manifest) is None
    assert "/tmp" in lint(manifest.replace('type = "tmpfs"', 'uri = "file:tmp"'))
    assert "/tmp" in lint(manifest.replace('"inspection_enclave"', '"enclave"'))


def test_the_inspection_enclaves_room_and_threads_follow_from_its_build(monkeypatch):
    def room(memory_gib):
        variables = tomllib.loads(rendered(inspection=True, memory_gib=memory_gib))["loader"]["env"]
        assert int(variables["RAYON_NUM_THREADS"]) <= 8
        monkeypatch.setenv("SENTINEL_MEMORY_GIB", variables["SENTINEL_MEMORY_GIB"])
        return room_in_bytes() / GIB

    flux_in_bfloat16 = 31.4
    assert 0 < room(4) < room(32) < flux_in_bfloat16 < room(64) < 64
    with pytest.raises(InputError, match="at least 4 GiB"):
        room(2)


def test_the_simulations_manifest_is_as_strict_but_not_for_production(lint):
    require_secure(tomllib.loads(rendered("gramine-direct")), "gramine-direct")
    assert "loader.argv must be" in lint(rendered("gramine-direct"))


def test_the_manifest_mounts_what_the_enclave_uses():
    manifest = tomllib.loads(rendered(version=7, memory_gib=16))
    assert {mount["path"]: mount["key_name"] for mount in manifest["fs"]["mounts"]} == {
        str(gramine.STATE / "sealed"): gramine.SEALING_KEY,
        str(gramine.STATE / "outbox"): gramine.OUTBOX_KEY,
    }
    assert (manifest["sgx"]["isvsvn"], manifest["sgx"]["enclave_size"]) == (7, "16G")
    assert "file:/" not in rendered()


@pytest.mark.parametrize(
    "option",
    [
        "loader.insecure__use_cmdline_argv = true",
        "loader.insecure__use_host_env = true",
        "loader.insecure__disable_aslr = true",
        'loader.argv_src_file = "file:argv"',
        'loader.env_src_file = "file:env"',
        'loader.log_file = "log"',
        "loader.env.GRPC_TRACE.passthrough = true",
        "loader.env.MKL_NUM_THREADS.passthrough = true",
        'loader.env.PYTHONINSPECT = "1"',
        'fs.insecure__keys._sgx_mrenclave = "00"',
        "sys.insecure__allow_eventfd = true",
        "sys.experimental__enable_flock = true",
        "sys.allowed_ioctls = [{ request_code = 1 }]",
        'sys.debug__mock_syscalls = [{ name = "getrandom" }]',
        "sys.enable_extra_runtime_domain_names_conf = true",
        'sgx.allowed_files = ["file:state/"]',
        'sgx.file_check_policy = "allow_all_but_log"',
        "sgx.insecure__allow_memfaults_without_exinfo = true",
        "sgx.insecure__rpc_thread_num = 4",
        'sgx.seal_key.flags_mask = "0x0"',
        "sgx.enable_stats = true",
        'sgx.profile.enable = "all"',
        "sgx.vtune_profile = true",
        "sgx.option_of_a_later_gramine = true",
    ],
)
def test_an_insecure_option_is_refused_by_name(lint, option):
    assert option.partition(" ")[0] in lint(f"{rendered()}\n{option}\n")


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("sgx.debug = false", "sgx.debug = true", "sgx.debug lets the host read"),
        ("sgx.debug = false", 'sgx.debug = true\n"sgx.debug" = false', "sgx.debug lets the host"),
        ('"/lib"', '"/state/outbox:/lib"', "LD_LIBRARY_PATH must be /lib"),
        ('"/python/modules', '"/state/outbox:/python/modules', "PYTHONPATH must be"),
        ('"error"', '"warning"', "loader.log_level"),
        ('"dcap"', '"none"', "sgx.remote_attestation must be dcap"),
        ("sys.disallow_subprocesses = true", "", "sys.disallow_subprocesses must be true"),
        ('"-S",', '"-S", "-i",', "loader.argv must be"),
        ('"_sgx_mrenclave"', '"_sgx_mrsigner"', "/state/sealed encrypted under"),
        ('"encrypted"', '"untrusted_shm"', "/state/sealed encrypted under"),
        ("mounts = [", 'mounts = [{ type = "untrusted_shm", path = "/dev/shm" },', "has /dev/shm"),
        ('path = "/state/sealed"', 'path = "/other"', "lacks /state/sealed"),
        ("fs.root.uri", 'fs.root.type = "untrusted_shm"\nfs.root.uri', "fs.root.type"),
        ("sgx.isvsvn = 1", "sgx.isvsvn = {{ version }}", "not a rendered manifest"),
    ],
)
def test_a_weakened_setting_is_refused(lint, old, new, fault):
    assert old in rendered()
    assert fault in lint(rendered().replace(old, new))


@pytest.mark.parametrize("settings", [{"memory_gib": 3}, {"memory_gib": 0}, {"version": 65536}])
def test_settings_that_sgx_cannot_take_are_refused(settings):
    with pytest.raises(InputError, match="must be"):
        rendered(**settings)
