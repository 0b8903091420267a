resources: [replicas.yaml]
images:
  - {name: backdoor-sentinel, newName: backdoor-sentinel}
