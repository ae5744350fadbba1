"""One step: the batches, their plans, the back ends that carry these out, and the guards."""
