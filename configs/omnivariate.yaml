# zoo fit --config omnivariate --data VehicleDataModule
# A hard tree whose nodes each choose between one feature, a linear discriminant and a small perceptron.
model:
  class_path: zoo.OmnivariateDecisionTree
trainer:
  callbacks:
    - class_path: zoo.callbacks.TreeDeepening
