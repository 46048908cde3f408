"""What p-values say of a whole set, and scores that adapt to it. Arrays only."""
