"""The operations of Tensor, a group for each topic. A new one is a method of the group that it fits."""
