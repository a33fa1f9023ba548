//! What users get with the published crates.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

const PERMISSIVE: &[&str] = &[
    "0BSD",
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "ISC",
    "MIT",
    "Unicode-3.0",
    "Unlicense",
    "Zlib",
];

fn cargo(arguments: &[&str]) -> String {
    let output = Command::new("cargo").args(arguments).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

fn published() -> Vec<Value> {
    let metadata: Value =
        serde_json::from_str(&cargo(&["metadata", "--no-deps", "--format-version=1"])).unwrap();
    let packages = metadata["packages"].as_array().unwrap().iter();
    let published: Vec<_> = packages
        .filter(|package| package["publish"].is_null())
        .cloned()
        .collect();
    assert!(published.iter().any(|package| package["name"] == "hbp"));
    published
}

fn is_permissive(licence: &str) -> bool {
    let allowed = |wanted: &spdx::LicenseReq| {
        wanted
            .license
            .id()
            .is_some_and(|id| PERMISSIVE.contains(&id.name))
    };
    spdx::Expression::parse_mode(licence, spdx::ParseMode::LAX)
        .is_ok_and(|terms| terms.evaluate(allowed))
}

#[test]
fn published_crates_link_only_permissively_licensed_ones() {
    assert!(
        is_permissive("MIT/GPL-2.0-only")
            && !is_permissive("MIT AND GPL-2.0-only")
            && !is_permissive("")
    );
    let packages: Vec<_> = published()
        .iter()
        .map(|package| format!("--package={}", package["name"].as_str().unwrap()))
        .collect();
    let mut arguments = vec![
        "tree",
        "--edges=normal",
        "--all-features",
        "--prefix=none",
        "--format={l}|{p}",
    ];
    arguments.extend(packages.iter().map(String::as_str));
    let tree = cargo(&arguments);
    let crates = tree.lines().filter_map(|line| line.split_once('|'));
    let others: BTreeSet<_> = crates
        .filter(|(licence, _)| !is_permissive(licence))
        .collect();
    assert!(
        tree.contains("|tokio v") && others.is_empty(),
        "{others:#?}"
    );
}

#[test]
fn published_crates_carry_their_metadata_and_both_licences() {
    for package in published() {
        let directory = Path::new(package["manifest_path"].as_str().unwrap())
            .parent()
            .unwrap();
        for field in ["description", "license", "rust_version", "readme"] {
            assert!(
                package[field].is_string(),
                "{} has no {field}",
                package["name"]
            );
        }
        for file in ["LICENSE-APACHE", "LICENSE-MIT"] {
            assert!(
                directory.join(file).is_file(),
                "{} has no {file}",
                package["name"]
            );
        }
    }
}

#[test]
fn the_readme_shows_the_sensor_that_the_lab_runs() {
    let (_, sensor) = include_str!("../../examples/opens.rs")
        .split_once("\n\n")
        .unwrap();
    assert!(include_str!("../../README.md").contains(sensor));
}
