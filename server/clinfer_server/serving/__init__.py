"""The transports in front of the runtime. They translate and delegate."""
