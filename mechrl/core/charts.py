"""What all charts share: colour-blind-safe colours, and rendering without a network."""

import altair as alt
import vl_convert

# From the Okabe-Ito palette.
FINDING, CONTROL, SECOND, THIRD = "#0072B2", "#8A8F98", "#E69F00", "#009E73"


def signed_scale(limit: float) -> alt.Scale:
    """A diverging scale that is centred on zero."""
    limit = limit or 1.0
    return alt.Scale(scheme="blueorange", domain=[-limit, limit], domainMid=0)


def to_svg(chart: alt.TopLevelMixin) -> str:
    """Static SVG, in which all text is escaped."""
    with alt.data_transformers.disable_max_rows():
        return vl_convert.vegalite_to_svg(chart.to_dict(), allowed_base_urls=[])


def standalone_page(chart: alt.TopLevelMixin) -> str:
    return f'<!doctype html>\n<meta charset="utf-8">\n<title>mechrl</title>\n{to_svg(chart)}\n'
