"""From tensors that span devices to one tensor on each, with the copies between them."""
