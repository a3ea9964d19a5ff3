# An overlay to copy: your namespace, your image and an agent.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: agents
resources: [../base, agent.yaml]
images:
  - {name: registry.example/checkvalve, newName: registry.example/team/checkvalve, newTag: "1"}
