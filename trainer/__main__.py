import os
import sys

from trainer.hardware.process import die_with_parent

if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()  # Otherwise the ranks of a killed torchrun train on, and hold the run folder.
    try:
        from trainer.cli import main
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(main(sys.argv[1:]))
