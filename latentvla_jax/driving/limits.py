"""The physical limits that logs, rows and records are validated against. No road vehicle exceeds them."""

MAX_SPEED = 100.0  # m/s
MAX_ACCELERATION = 100.0  # m/s^2, of a measured value, which includes the noise of an inertial sensor.
MAX_MEAN_ACCELERATION = 20.0  # m/s^2, between the mean velocities of consecutive 0.5 s steps.
MAX_LABEL_ACCELERATION = 80.0  # m/s^2, the same for labels, which in official files span dropped frames.
MAX_YAW_RATE = 2.0  # rad/s
MAX_REVERSE_SPEED = 8.0  # m/s, sustained.
MAX_REVERSE_DISTANCE = 100.0  # meters, net of forward travel, in any interval of a log.
