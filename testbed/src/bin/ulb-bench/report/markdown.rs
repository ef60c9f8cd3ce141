//! Tables that are padded, so that they read well in a terminal too.

use serde_json::Value;

use super::{Bound, Report, Section, Table};
use crate::row;

impl Report {
    pub fn markdown(&self) -> String {
        let parts =
            self.sections.iter().map(|section| format!("## {}\n\n{}\n", section.part, section.markdown()));
        parts.chain([format!("## targets\n\n{}", self.targets())]).collect()
    }

    pub(super) fn targets(&self) -> String {
        let mut table = Table::new("", &["figure", "measured", "target", "verdict"]);
        for target in self.sections.iter().flat_map(|section| &section.findings.targets) {
            let verdict = match target.lost_percent {
                _ if target.is_met() => "met".to_owned(),
                Some(lost) => format!("**missed**: {}% lost", figure(lost)),
                None => "**missed**".to_owned(),
            };
            let bound = match target.bound {
                Bound::AtMost(most) => format!("≤ {}", figure(most)),
                Bound::AtLeast(least) => format!("≥ {}", figure(least)),
            };
            table.push(row![&*target.figure, target.measured, bound, verdict]);
        }
        table.markdown()
    }
}

impl Section {
    pub(super) fn markdown(&self) -> String {
        let tables =
            self.findings.tables.iter().map(|table| format!("{}:\n\n{}\n", table.title, table.markdown()));
        tables.chain([format!("Measured on {}.\n", self.conditions)]).collect()
    }
}

impl Table {
    fn markdown(&self) -> String {
        let mut lines = vec![String::from("|"); self.rows.len() + 2];
        for (index, heading) in self.columns.iter().enumerate() {
            let cells: Vec<_> = self.rows.iter().map(|row| text(row.get(index))).collect();
            let width = cells.iter().chain([heading]).map(|cell| cell.chars().count()).fold(3, usize::max);
            let numeric = self.rows.iter().any(|row| row.get(index).is_some_and(Value::is_number));
            let rule = "-".repeat(width - 1) + if numeric { ":" } else { "-" };
            for (line, cell) in lines.iter_mut().zip([heading, &rule].into_iter().chain(&cells)) {
                *line += &if numeric { format!(" {cell:>width$} |") } else { format!(" {cell:width$} |") };
            }
        }
        lines.join("\n") + "\n"
    }
}

pub(super) fn text(cell: Option<&Value>) -> String {
    match cell {
        Some(Value::String(text)) => text.clone(),
        other => other.and_then(Value::as_f64).map_or_else(|| "n/a".to_owned(), figure),
    }
}

/// A whole number in full, and any other to three digits, but no finer than a thousandth.
pub fn figure(number: f64) -> String {
    let size = number.abs();
    if size < 100.0 && size.fract() != 0.0 {
        let decimals = 1 + usize::from(size < 10.0) + usize::from(size < 1.0);
        return format!("{number:.decimals$}");
    }
    let mut digits = format!("{size:.0}");
    for position in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(position, ',');
    }
    if number < 0.0 { format!("-{digits}") } else { digits }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Target;

    #[test]
    fn figures_keep_three_digits_and_group_thousands() {
        let figures = [0.0, 0.3333, 1.004, 36.04, 999.0, 1234.5678, -1000.0, 1_048_576.0].map(figure);
        assert_eq!(figures, ["0", "0.333", "1.00", "36.0", "999", "1,235", "-1,000", "1,048,576"]);
    }

    #[test]
    fn a_figure_that_is_too_high_or_meaningless_misses_its_target() {
        let met = [1.0, 1.001, -0.1, f64::NAN].map(|figure| Target::at_most("", figure, 1.0).is_met());
        assert_eq!(met, [true, false, false, false]);
    }

    #[test]
    fn a_rate_that_is_too_low_or_meaningless_misses_its_target() {
        let met = [2.0, 1.999, f64::INFINITY].map(|figure| Target::at_least("", figure, 2.0).is_met());
        assert_eq!(met, [true, false, false]);
    }

    #[test]
    fn a_low_cost_misses_its_target_if_ulb_lost_more_than_its_peer() {
        let met = |lost| Target::at_most("", 0.5, 1.0).unless_lossy(lost).is_met();
        assert_eq!([[0.0, 0.0], [2.5, 2.0], [14.9, 2.0]].map(met), [true, true, false]);
    }
}
