# zoo fit --config gal --data VehicleDataModule
# A network of one hidden layer that adds the units that pay, and prunes those that do not.
model:
  class_path: zoo.GALNetwork
trainer:
  callbacks:
    - class_path: zoo.callbacks.UnitInsertion
    - class_path: zoo.callbacks.Pruning
