"""From what a user names to shards, their listings, and the bytes of each image."""
