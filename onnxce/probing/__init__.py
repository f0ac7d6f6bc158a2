"""`probe`: the profile of an unknown device, from small trials. Nothing here reads a provider's name or profile."""
