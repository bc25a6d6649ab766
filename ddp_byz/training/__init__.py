"""A step of the testbed: who takes part, what they compute, and the model that learns."""
