"""Pictures made for training, whose faults and order are known by construction."""
