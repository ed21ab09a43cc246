"""Do the intervals hold the truth when users break a model's assumptions?

python inference/kinds_of_users.py [SHUFFLE] [MODEL ...]
"""

import sys

from processes import header, row

import bayesclick as bc
from bayesclick.experiments import worlds

MODELS = ("Unified", "PBM", "UBM", "Cascade", "DCM", "CCM", "SDBN", "DBN", "GCM")
SEED, OFTEN = 2027, 300


def main(shuffle, names):
    header("Users", *names)
    for users in worlds.WORLDS:
        world, cells = worlds.simulate(users, shuffle=shuffle, seed=SEED), []
        for name in names:
            table = getattr(bc, name)().fit(world.log, progress=False).estimates("attractiveness")
            covered, error = world.accuracy(table, OFTEN)
            cells.append(f"{world.accuracy(table)[0]:.2f}, {covered:.2f}, {error:.3f}")
        row(f"`{users}`", *cells)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 0.7, sys.argv[2:] or MODELS)
