"""The box findings of a result folder, and the decisions on them."""
