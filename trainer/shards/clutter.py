"""The names of files and folders that are never data, in a folder or in a tar file."""

# What operating systems, network drives and Python leave in folders, in lower case. Many hold copies of the images.
CLUTTER = {
    *("__macosx", "network trash folder", "temporary items", "icon\r"),
    *("thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot"),  # Synology
    *("@recycle", "@recently-snapshot", "@__thumb", "@transcode"),  # QNAP
    *("~snapshot", "lost+found", "__pycache__", ".ipynb_checkpoints"),
}
