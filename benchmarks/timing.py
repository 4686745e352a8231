"""Wall-clock timing that waits for the device."""

import argparse
import platform
import statistics
import time

import torch


def start(parser):
    """Parse the arguments, with a --device among them, and name the machine."""
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    args = parser.parse_args()
    print(describe(args.device), flush=True)
    torch.manual_seed(0)
    return args


def describe(device):
    """Make the device current, and name it."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device.index or 0)
    machine = torch.cuda.get_device_name(device) if on_gpu else platform.machine()
    return f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def seconds(function, device):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - start


def median_seconds(jobs, device, rounds):
    """Per job, after a warm-up. Jobs take turns, so that a busy spell falls on all of them."""
    samples = [[seconds(job, device) for job in jobs] for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]
