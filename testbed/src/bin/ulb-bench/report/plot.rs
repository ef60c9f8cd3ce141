//! One SVG, with a bar chart for each table that asks for one.

use super::markdown::text;
use super::{Bars, Report, Table};

const WIDTH: usize = 820;
const LINE: usize = 20;
const BARS_START: usize = 270;
const LONGEST_BAR: f64 = 470.0;
const OURS: &str = "#0969da";
const OTHERS: &str = "#8c959f";

impl Report {
    pub(super) fn svg(&self) -> String {
        let tables = self.sections.iter().flat_map(|section| &section.findings.tables);
        let lines: Vec<_> =
            tables.filter_map(|table| Some(chart(table, table.plot.as_ref()?))).flatten().collect();
        let height = (lines.len() + 1) * LINE;
        let mut svg = format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
"#
        );
        for (number, line) in (1..).zip(lines).filter(|(_, line)| !line.is_empty()) {
            svg += &format!("<g transform=\"translate(0 {})\">{line}</g>\n", number * LINE);
        }
        svg + "</svg>\n"
    }
}

/// Its lines, each drawn on a baseline at zero.
fn chart(table: &Table, bars: &Bars) -> Vec<String> {
    let length = |row: &Vec<serde_json::Value>| row.get(bars.column)?.as_f64();
    let longest = table.rows.iter().filter_map(length).fold(f64::MIN_POSITIVE, f64::max);
    let unit = table.columns.get(bars.column).map_or("", String::as_str);
    let mut lines = vec![
        format!(r#"<text x="10" font-weight="bold">{}</text>"#, escape(&table.title)),
        format!(r#"<text x="{BARS_START}" font-style="italic">{}</text>"#, escape(unit)),
    ];
    for row in &table.rows {
        let names: Vec<_> = row.iter().take(bars.labels).map(|cell| text(Some(cell))).collect();
        let colour = if bars.labels == 1 || names.iter().any(|name| name == "ulb") { OURS } else { OTHERS };
        let width = (LONGEST_BAR * length(row).unwrap_or(0.0) / longest).max(1.0).round() as usize;
        let (name, value) = (escape(&names.join(" · ")), escape(&text(row.get(bars.column))));
        lines.push(
            [
                format!(r#"<text x="{}" text-anchor="end">{name}</text>"#, BARS_START - 8),
                format!(r#"<rect x="{BARS_START}" y="-12" width="{width}" height="15" fill="{colour}"/>"#),
                format!(r#"<text x="{}">{value}</text>"#, BARS_START + width + 6),
            ]
            .concat(),
        );
    }
    lines.push(String::new());
    lines
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
