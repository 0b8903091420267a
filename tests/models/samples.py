"""Adapters and add-ons as servers load them, and what a pipeline makes with them."""

import diffusers
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import save_file

from tests.support.pipelines import WIDTH, quiet


def load(folder, **options):
    return quiet(diffusers.DiffusionPipeline.from_pretrained(folder, **options))


def draw(pipe, prompt="a boot"):
    seed = torch.Generator().manual_seed(0)
    return pipe(prompt, num_inference_steps=2, generator=seed, output_type="latent").images


def write_lora(pipe, path, seed=1, metadata=None):
    """In the layout of kohya's trainer, with two ranks and a part for the text encoder."""
    rng, tensors = torch.Generator().manual_seed(seed), {}
    targets = [("lora_unet_", pipe.unet, "attn2.to_q", 3), ("lora_unet_", pipe.unet, "to_v", 2)]
    targets.append(("lora_te_text_model_", pipe.text_encoder, "_proj", 2))
    for prefix, network, ending, rank in targets:
        for name, layer in network.named_modules():
            if name.endswith(ending):
                key = prefix + name.replace(".", "_")
                down = torch.randn(rank, layer.in_features, generator=rng)
                tensors[f"{key}.lora_down.weight"] = 0.2 * down
                up = torch.randn(layer.out_features, rank, generator=rng)
                tensors[f"{key}.lora_up.weight"] = 0.2 * up
                tensors[f"{key}.alpha"] = torch.tensor(1.0)
    save_file(tensors, path, metadata)
    return str(path)


def vectors(seed, count=1):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))


def safety_checker():
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    small["num_attention_heads"] = 1
    vision = small | {"image_size": 32, "patch_size": 16}
    config = transformers.CLIPConfig(text_config=small, vision_config=vision, projection_dim=8)
    return {
        "safety_checker": StableDiffusionSafetyChecker(config),
        "feature_extractor": transformers.CLIPImageProcessor(size=32, crop_size=32),
    }


def add_ip_adapter(pipe):
    crossing = [name for name in pipe.unet.attn_processors if "attn2" in name]
    layers = {
        f"{2 * i + 1}.{name}.weight": torch.randn(8, WIDTH)
        for i in range(len(crossing))
        for name in ("to_k_ip", "to_v_ip")
    }
    projection = {
        "proj.weight": torch.randn(4 * WIDTH, 8),
        "proj.bias": torch.zeros(4 * WIDTH),
        "norm.weight": torch.ones(WIDTH),
        "norm.bias": torch.zeros(WIDTH),
    }
    pipe.unet._load_ip_adapter_weights({"image_proj": projection, "ip_adapter": layers})


def with_controlnet(pipe):
    controlnet = diffusers.ControlNetModel.from_unet(
        pipe.unet, conditioning_embedding_out_channels=(4, 4)
    )
    kind = diffusers.StableDiffusionControlNetImg2ImgPipeline
    return quiet(kind(**pipe.components, controlnet=controlnet, requires_safety_checker=False))
