//! Keeps the tables of docs/performance.md in step with docs/performance.json.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::Report;

const END: &str = "<!-- end -->";

impl Report {
    pub fn publish(&self, docs: &Path) -> Result<()> {
        let (data, page) = (docs.join("performance.json"), docs.join("performance.md"));
        let mut all = if data.exists() { Self::read(&data)? } else { Self::new() };
        self.sections.iter().for_each(|section| all.add(section.clone()));

        let text = fs::read_to_string(&page).with_context(|| format!("read {}", page.display()))?;
        let mut text = fill(&text, "targets", &all.targets())?;
        for section in &all.sections {
            text = fill(&text, &section.part, &section.markdown())?;
        }
        fs::write(page, text)?;
        all.save_data(&data)
    }
}

fn fill(page: &str, name: &str, content: &str) -> Result<String> {
    let start = format!("<!-- bench: {name} -->");
    let around = page.split_once(&start).and_then(|(before, rest)| {
        let (_, after) = rest.split_once(END).filter(|(old, _)| !old.contains("<!--"))?;
        Some((before, after))
    });
    let (before, after) =
        around.with_context(|| format!("performance.md needs the lines {start} and {END}"))?;
    Ok(format!("{before}{start}\n{content}{END}{after}"))
}

#[cfg(test)]
mod tests {
    use super::fill;

    #[test]
    fn only_the_marked_block_changes() {
        let page = |table| format!("a\n<!-- bench: x -->\n{table}<!-- end -->\nb\n<!-- end -->\n");
        assert_eq!(fill(&page("old\n"), "x", "new\n").unwrap(), page("new\n"));
        assert!(fill(&page(""), "y", "").is_err());
    }

    #[test]
    fn a_lost_end_marker_costs_no_prose() {
        assert!(fill("<!-- bench: x -->\nprose\n<!-- bench: y -->\n<!-- end -->", "x", "").is_err());
    }
}
