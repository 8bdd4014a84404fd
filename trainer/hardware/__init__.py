"""Facts about the machine and the launch, as plain records."""
