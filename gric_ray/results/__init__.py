"""The result folder: what it holds, who may write to it, and how it changes without losing anything."""
