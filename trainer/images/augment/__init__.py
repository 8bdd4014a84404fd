"""torchvision's transforms on the GPU.

A worker draws each sample's parameters (`pipeline`, `draws`, `policies`) and notes them as edits (`canvas`). It
sorts a batch's edits into tables (`tables`), over which the training process runs kernels (`render`).
"""
