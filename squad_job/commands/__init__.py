"""What the commands do, above training, the methods and search. `train` itself is `Trainer`."""
