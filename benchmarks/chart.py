"""The race as a picture."""

# Okabe and Ito's colours, which colour-blind people can tell apart.
COLOURS = ["#0072b2", "#e69f00", "#cc79a7", "#009e73", "#999999"]


def draw(rates, title, path):
    """`rates` has a dict of engines for each workload, with Oddsmith first."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes, engines = figure.add_subplot(), list(dict.fromkeys(name for by in rates.values() for name in by))
    width = 0.85 / max(1, len(engines))
    for number, (engine, colour) in enumerate(zip(engines, COLOURS, strict=False)):
        bars = {at: by[engine] / by[engines[0]] for at, by in enumerate(rates.values()) if engine in by}
        places = [at + (number - (len(engines) - 1) / 2) * width for at in bars]
        axes.bar(places, list(bars.values()), width, label=engine, color=colour)
    axes.set_xticks(range(len(rates)), [name.replace("_", "_\n") for name in rates])
    axes.set(ylabel="Rate, as a share of Oddsmith's", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(path, dpi=110)
