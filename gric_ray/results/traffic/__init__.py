"""What a service has scored: first in a journal, and then as one set for each day."""
