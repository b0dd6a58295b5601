"""What differs between operating systems: cores, memory, interrupts and cache folders."""
