"""The stage of `audit --boxes`: fits heads on the stored patch features, and judges every box."""
