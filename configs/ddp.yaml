# zoo fit --config gal --config ddp --data VehicleDataModule
# Add to any other preset to train in all the processes that torchrun starts.
trainer:
  strategy: ddp
