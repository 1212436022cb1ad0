"""DMA and semaphores on the CPU, within a device and between devices."""
