sum: 1.out 2.out 3.out 4.out
	cat $^ | cksum > $@

%.out: input
	sed s/id/$*/ $< | sort -k2 | gzip -n > $@
