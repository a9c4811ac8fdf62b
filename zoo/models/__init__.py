"""The LightningModules: forward, loss, and how each kind of model grows and shrinks."""
