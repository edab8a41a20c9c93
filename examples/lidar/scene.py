"""Generates an airborne survey of a village on rolling ground."""

import itertools

import numpy as np

from lidar.cloud import Cloud

WIDTH, DEPTH, PLOT = 120, 80, 20  # metres
PULSES = 8  # a square metre
CAR, GROUND, TREE, HOUSE = 1, 2, 5, 6  # LAS codes


def generate(seed: int) -> Cloud:
    random = np.random.default_rng(seed)
    xy = random.uniform(0, (WIDTH, DEPTH), (WIDTH * DEPTH * PULSES, 2))
    height, label = np.zeros(len(xy)), np.full(len(xy), GROUND)

    def place(centre: np.ndarray, code: int, length: float, width: float, tall: float) -> None:
        """Raises the pulses that meet the object before anything else."""
        turn = random.uniform(0, np.pi)
        axes = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
        along, across = np.abs((xy - centre) @ axes / (length / 2, width / 2)).T
        if code == TREE:
            dome = np.sqrt(np.maximum(1 - along**2 - across**2, 0))
            top = (dome > 0) * tall * (0.5 + 0.5 * dome * random.power(3, len(xy)))
        else:
            pitch = random.uniform(0, 0.4) if code == HOUSE else 0.1
            top = (np.maximum(along, across) < 1) * tall * (1 - pitch * across)
        hit = top > height
        height[hit], label[hit] = top[hit], code

    for corner in itertools.product(range(0, WIDTH, PLOT), range(0, DEPTH, PLOT)):
        spots = corner + random.uniform(0, PLOT, (4, 2))
        if random.random() < 0.7:
            centre = np.add(corner, PLOT / 2) + random.uniform(-3, 3, 2)
            place(centre, HOUSE, *random.uniform((8, 6, 4), (16, 10, 10)))
        place(spots[0], CAR, 4.3, 1.8, 1.5)
        for spot in spots[1:]:
            crown = random.uniform(2, 9)
            place(spot, TREE, crown, crown, crown * random.uniform(0.8, 1.8))

    # Some pulses go on through the leaves, and return a second time from the ground.
    through = (label == TREE) & (random.random(len(xy)) < 0.4)
    again = np.ones(through.sum(), dtype=int)
    xy = np.concatenate([xy, xy[through]])
    label = np.concatenate([label, GROUND * again])
    terrain = 2 * np.sin(xy[:, 0] / 23 + random.uniform(0, 6)) + 1.5 * np.cos(xy[:, 1] / 17)
    z = terrain + np.concatenate([height, 0 * again]) + random.normal(0, 0.03, len(xy))
    return Cloud(
        xyz=np.column_stack([xy, z]),
        label=label,
        intensity=random.lognormal(np.where(label == TREE, 6.2, 6.6), 0.5),
        return_number=np.concatenate([np.ones(len(through), dtype=int), 2 * again]),
        number_of_returns=np.concatenate([1 + through, 2 * again]),
    )
