# zoo fit --config hme --data VehicleDataModule
# A soft tree of small networks that splits the experts that pay, and drops those that do not.
model:
  class_path: zoo.HierarchicalMixtureOfExperts
trainer:
  callbacks:
    - class_path: zoo.callbacks.TreeDeepening
    - class_path: zoo.callbacks.Pruning
