"""Every guess about the data. Each is made once, before the run, and goes into a frozen spec."""
