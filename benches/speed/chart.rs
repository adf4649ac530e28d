//! Renders the backlog rates as an SVG bar chart, with an error bar from the minimum to the maximum.

use crate::report::{BacklogResult, format_number};

const WIDTH: u32 = 760;
const LEFT_MARGIN: f64 = 120.0;
const MAX_BAR_WIDTH: f64 = 560.0;
const ROW_HEIGHT: u32 = 22;

pub fn render_svg(backlogs: &[BacklogResult]) -> String {
    let rates = backlogs.iter().flat_map(|backlog| &backlog.rates);
    let max_rate = rates.map(|(_, measurement)| measurement.range().1).fold(0.0, f64::max);
    let to_x = |rate: f64| LEFT_MARGIN + rate / max_rate * MAX_BAR_WIDTH;
    let title = "Orders released per second from a full queue (median and range)";
    let (mut elements, mut y) = (vec![format!(r#"<text x="16" y="28" font-size="16">{title}</text>"#)], 36);
    for BacklogResult { label, rates } in backlogs {
        y += ROW_HEIGHT + 8;
        elements.push(format!(r#"<text x="16" y="{y}" font-weight="bold">{label}</text>"#));
        for (index, (name, measurement)) in rates.iter().enumerate() {
            y += ROW_HEIGHT;
            let (colour, (min, max)) = (if index == 0 { "#1f6feb" } else { "#9aa4af" }, measurement.range());
            let (top, middle, bar_width) = (y - 13, y - 5, to_x(measurement.median()) - LEFT_MARGIN);
            elements.extend([
                format!(r#"<text x="{}" y="{y}" text-anchor="end">{name}</text>"#, LEFT_MARGIN - 8.0),
                format!(r#"<rect x="{LEFT_MARGIN}" y="{top}" width="{bar_width:.1}" height="16" fill="{colour}"/>"#),
                format!(r#"<path d="M{:.1} {middle}H{:.1}" stroke="black"/>"#, to_x(min), to_x(max)),
                format!(r#"<text x="{:.1}" y="{y}">{}</text>"#, to_x(max) + 6.0, format_number(measurement.median())),
            ]);
        }
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {}" font-family="sans-serif" font-size="13">
<title>{title}</title>
<rect width="100%" height="100%" fill="white"/>
{}
</svg>
"#,
        y + ROW_HEIGHT,
        elements.join("\n")
    )
}
