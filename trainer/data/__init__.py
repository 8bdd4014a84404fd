"""From a torch Dataset to batches on the device."""
