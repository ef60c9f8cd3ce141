//! `make bench`. docs/performance.md gives the method of each part.
//!
//! To add a part, write a module in `parts/` that returns [`report::Findings`], name it in
//! [`parts::Part`], and put its markers in docs/performance.md. The outputs need no change.

mod cpu;
mod load;
mod memory;
mod options;
mod parts;
mod probe;
mod report;
mod stage;
mod standalone;
mod statistics;

use std::sync::LazyLock;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::options::Options;
use crate::parts::Bench;
use crate::report::{Conditions, Report, Section};

fn main() -> Result<()> {
    let options = Options::parse();
    let (report, failed) = match &options.from {
        Some(file) => (Report::read(file)?, Vec::new()),
        None => measure(&options)?,
    };
    println!("\n{}", report.markdown());
    report.save(&options.output)?;
    println!("Wrote results.md, results.json and results.svg in {}", options.output.display());
    if options.publish {
        report.publish(&ulb_testbed::checkout().join("docs"))?;
        println!("Updated docs/performance.md");
    }
    ensure!(failed.is_empty(), "these parts failed, as told above: {}", failed.join(", "));
    Ok(())
}

/// A part that fails does not cost the others their figures. Returns the names of those that did.
fn measure(options: &Options) -> Result<(Report, Vec<String>)> {
    let bench = Bench::new(options)?;
    let (mut report, mut failed) = (Report::new(), Vec::new());
    for part in options.parts() {
        progress(&format!("Part: {part}"));
        let conditions = Conditions::now(&options.programs)?;
        match part.run(&bench) {
            Ok(findings) => report.add(Section { part: part.to_string(), conditions, findings }),
            Err(error) => {
                eprintln!("The part {part} failed: {error:?}");
                failed.push(part.to_string());
            }
        }
        report.save(&options.output)?;
    }
    Ok((report, failed))
}

fn progress(text: &str) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    eprintln!("[{:3} s] {text}", START.elapsed().as_secs());
}
