# The inspection enclave: the log enclave's objects, with another image and more memory.
resources: [../enclave]
nameSuffix: -inspection
labels:
  - pairs: {app.kubernetes.io/name: sentinel-enclave-inspection}
    includeSelectors: true
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/image, value: backdoor-sentinel-inspection}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --inspection}
      - {op: replace, path: /spec/template/spec/containers/0/resources/limits/sgx.intel.com~1epc, value: 32Gi}
images:
  - {name: backdoor-sentinel-inspection, newName: backdoor-sentinel-inspection}
