"""What one step tells the device, built with NumPy alone."""
