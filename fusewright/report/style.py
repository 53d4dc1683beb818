"""The page's CSS. Greys are translucent and text inherits its colour, so a notebook's theme shows through."""

_RULES = {
    "": """--line:#8884; --soft:#8881; --green:#1f9254; --blue:#3b7ddd; --amber:#c27a06; --red:#dc3d43;
        --mono:ui-monospace,Menlo,Consolas,"DejaVu Sans Mono",monospace; font:14px/1.45 system-ui,sans-serif""",
    "h1": "font-size:20px; margin:8px 0 14px",
    "h2": "font-size:16px; margin:28px 0 8px",
    ".note": "color:color-mix(in srgb,currentColor 68%,transparent); font-size:12px",
    "p.note": "margin:6px 0",
    ".scrolls": "overflow-x:auto",
    ".fused": "--tint:var(--green)",
    ".kept": "--tint:var(--blue)",
    ".declined": "--tint:var(--amber)",
    ":is(.mismatch,.wrong)": "--tint:var(--red)",
    ".tiles": "display:flex; flex-wrap:wrap; gap:10px",
    ".tile": "border:1px solid var(--line); border-radius:8px; padding:8px 16px; min-width:110px",
    ".tile b": "display:block; font-size:24px; line-height:1.25; color:var(--tint,inherit)",
    ".verdict": """margin:14px 0 0; padding:8px 12px; border-left:4px solid var(--tint,var(--green));
        background:color-mix(in srgb,var(--tint,var(--green)) 12%,transparent)""",
    "table": "border-collapse:collapse; width:100%; margin:0; font-size:inherit; table-layout:auto",
    "table :is(th,td)": """text-align:left; vertical-align:baseline; padding:7px 14px 7px 0;
        border-bottom:1px solid var(--line)""",
    "table tbody tr": "background:none",
    "th": "font-size:12px; font-weight:600; opacity:.7; white-space:nowrap",
    ":is(.where,.source,.tensors,.lines)": "font:12px/1.5 var(--mono)",
    ":is(.where,.lines)": "overflow-wrap:anywhere",
    "td.where": "min-width:28ch",
    "td.why": "min-width:20ch; width:28%",
    ":is(.source,.tensors,.figure,.count)": "white-space:nowrap; font-variant-numeric:tabular-nums",
    "table td.count": "text-align:right; width:1%",
    "summary": "cursor:pointer",
    ".tensors summary div": "display:inline",
    ".tensors summary div+div": "display:block; margin-left:1.06em",
    ".tensors details>div": "margin-left:1.06em",
    ".badge": """border-radius:10px; padding:1px 9px; font-size:12px; font-weight:600; color:var(--tint);
        background:color-mix(in srgb,var(--tint) 15%,transparent)""",
    ".rewrite": "border:1px solid var(--line); border-radius:8px; margin:10px 0",
    ".rewrite>summary": "padding:9px 14px",
    ".rewrite>summary>*": "margin-right:10px",
    ".lines": "padding:0 14px 10px",
    ".sides": "display:flex; border-top:1px solid var(--line)",
    "figure": "flex:1 1 0; min-width:0; margin:0; padding:10px 14px 14px",
    "figure+figure": "border-left:1px solid var(--line)",
    "figure p": "text-align:center",
    "figcaption": "margin-bottom:10px",
    "svg": "display:block; width:100%; height:auto; margin:auto",
    "svg path": "fill:none; stroke:#888; stroke-width:1.1",
    "svg text": "fill:currentColor; font:12px var(--mono); text-anchor:middle",
    "svg text.type": "font-size:10px; opacity:.72",
    "svg rect": "fill:var(--fill); stroke:var(--edge)",
    ".input": "--fill:#8882; --edge:transparent",
    ".view": "--fill:transparent; --edge:#8889; stroke-dasharray:3 2",
    ".compute": "--fill:#3b7ddd22; --edge:var(--blue)",
    ":is(g,.legend span).fused": "--fill:#1f925440; --edge:var(--green); stroke-width:2",
    "g.fused text:not(.type)": "font-weight:700",
    ".legend span": """display:inline-block; margin-right:8px; padding:1px 10px; font-size:12px; border-radius:5px;
        background:var(--fill); border:1px solid var(--edge)""",
    ".legend .input": "border-radius:12px",
    ".legend .view": "border-style:dashed",
}

STYLE = "".join(f".fusewright {selector}{{{' '.join(rule.split())}}}\n" for selector, rule in _RULES.items())
PAGE_STYLE = ":root{color-scheme:light dark}body{max-width:1400px;margin:0 auto;padding:16px 24px 48px}"
