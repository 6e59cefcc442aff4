use super::read;

fn rates(text: &str) -> Vec<f64> {
    read(text.as_bytes(), None)
        .unwrap_or_else(|error| panic!("{text:?}: {error}"))
        .rates
}

fn refusal(text: &str) -> String {
    read(text.as_bytes(), None).err().unwrap()
}

#[test]
fn every_layout_of_one_table_gives_the_same_rates() {
    for text in [
        "1000\n1000\n2.5\n2.5",
        "rate\n1.000\n1.000\n2,5\n2,5\n",
        "rate\n\"1,000\"\n\"1,000\"\n2.5\n2.5\n",
        "Load report, March\n\n Time , Rate \n 10 , 1000 \n,\n12,2.5\n",
        "sep=;\nZeit;Rate\r01.03.2025 23:59:59;1.000,0\r02.03.2025 00:00:01;2,5\r",
        "rate,timestamp\n1e3,1740873599\n2.5,1740873601\n",
        "date,time,host,rate\n2025-03-01,23:59:59,a,1000\n2025-03-02,00:00:01,a,2.5\n",
        "t,rate\n3/1/2025 11:59:59 PM,1000\n3/2/2025 12:00:01 AM,2.5\n",
        "t,rate\n1/3/2025 23:59:59,1000\n2/3/2025 0:00:01,2.5\n",
        "Label,Requests\n2025/03/01 23:59:59,1000\n2025/03/02 00:00:01,2.5\n",
        "t,rate\n1 Mar 2025 23:59:59,1000\n2 Mar 2025 00:00:01,2.5\n",
        "rate,note\n1000,launch\n1000,\n2.5,ok\n2.5,ok\n",
        "23:59:59|1000\n00:00:01|2.5\n",
        "time   rate\n0    1000\n2    2.5\n",
        "ms,rate\n0,900\n500,1100\n1000,1000\n1500,1000\n2000,2\n2500,3\n3000,2\n3500,3\n",
    ] {
        assert_eq!(rates(text), [1000.0, 1000.0, 2.5, 2.5], "{text:?}");
    }
}

#[test]
fn a_gap_keeps_the_rate_before_it_and_is_counted() {
    let trace = read(b"0,1\n1,2\n4,3\n5,4\n", None).unwrap();
    assert_eq!(
        (trace.rates, trace.gaps),
        (vec![1.0, 2.0, 2.0, 2.0, 3.0, 4.0], 1)
    );
}

#[test]
fn a_refusal_names_the_line_or_the_columns() {
    assert!(refusal("rate\n5\n\n\nNaN\n6\n").starts_with("line 5: \"NaN\""));
    assert!(refusal("time,rate\n0,5\n1,\n2,5\n").starts_with("line 3"));
    for spoilt_first_row in [
        "rate\nn/a\n6\n",
        "rate\nabout 5\n6\n",
        "t,rate\n10:00,#REF!\n10:01,6\n10:02,6\n",
    ] {
        assert!(
            refusal(spoilt_first_row).starts_with("line 2"),
            "{spoilt_first_row:?}"
        );
    }
    assert!(refusal("time,eu,us\n0,5,6\n1,5,6\n").ends_with("--column: eu, us"));
}

#[test]
fn random_text_is_read_or_refused_and_never_panics() {
    let pieces = [
        "1",
        "0",
        "25",
        ",",
        ".",
        ";",
        "\n",
        "\n",
        "\"",
        " ",
        "-",
        ":",
        "é",
        "e9",
        "2025-03-01",
        "\t",
    ];
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..3000 {
        let text: String = (0..random.usize(..12))
            .map(|_| pieces[random.usize(..pieces.len())])
            .collect();
        if let Ok(trace) = read(text.as_bytes(), None) {
            assert!(trace.rates.iter().any(|rate| *rate > 0.0), "{text:?}");
        }
    }
}
