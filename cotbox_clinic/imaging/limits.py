"""What one file may ask of this machine. Each limit lies above what real studies bring."""

FRAME_PIXELS = 80_000_000
FRAMES = 100_000
INFLATED_BYTES = 1024**3
HEADER_BYTES = 128 * 1024**2
VALUE_BYTES = 4 * 1024**2
ELEMENTS = 1_000_000
NESTING = 32
DECODER_SECONDS = 120
DECODER_BYTES = 4 * 1024**3
