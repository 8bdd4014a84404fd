import gc
import os
import sys
import tempfile

from trainer.hardware.process import die_with_parent

if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()  # Otherwise the ranks of a killed torchrun train on, and hold the run folder.
    try:
        tempfile.gettempdir()  # Importing torch's compiler needs it, and would end in a traceback.
    except FileNotFoundError:
        sys.exit("error: no temporary folder can be written to. Free some space, or set TMPDIR to another disk.")
    # What the imports create lives to the end. Walking it costs seconds here, pauses in training, and more at exit.
    gc.disable()
    try:
        from trainer.cli import main
    except KeyboardInterrupt:
        sys.exit(130)
    gc.freeze()
    gc.enable()
    code = main(sys.argv[1:])
    gc.freeze()
    sys.exit(code)
