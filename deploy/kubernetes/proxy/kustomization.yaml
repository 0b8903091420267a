resources: [proxy.yaml]
