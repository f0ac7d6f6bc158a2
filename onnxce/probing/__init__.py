"""`probe`: the profile of an unknown device, from small probes. Nothing here reads a provider's name or profile."""
