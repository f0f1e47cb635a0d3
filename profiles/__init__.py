"""What hardware costs: the profile format, shipped profiles, and prices of kernels and messages."""

from profiles.cluster import Cluster
from profiles.files import SHIPPED, load_profile, overlay, save_profile
from profiles.format import Profile
from profiles.kernels import kernel_key

__all__ = ["SHIPPED", "Cluster", "Profile", "kernel_key", "load_profile", "overlay", "save_profile"]
