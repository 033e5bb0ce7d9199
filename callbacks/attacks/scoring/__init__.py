"""The scorer's side of the attacks. Only this code may read the ground truth."""
