"""From a kernel of plain loops to one that is tiled, vectorised and ready to print."""
