"""sd-scripts' cache files, which lie beside the pictures."""
