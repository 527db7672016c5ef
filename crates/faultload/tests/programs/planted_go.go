// Bugs in error paths, each with a mended twin: planted_go NAME [mended]. A comment marks the line of each finding.
package main

import (
	"bufio"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

const text = "one line of the report\n"

var mended = len(os.Args) > 2

func saveNumber(number int) error {
	return os.WriteFile("out", []byte(fmt.Sprintln(number)), 0o644)
}

func deferredClose() error {
	out, err := os.Create("out")
	if err != nil {
		return err
	}
	defer out.Close() // bug: deferredClose
	if _, err := out.WriteString(text); err != nil {
		return err
	}
	if mended {
		return out.Close()
	}
	return nil
}

func uncheckedFlush() error {
	out, err := os.Create("out")
	if err != nil {
		return err
	}
	writer := bufio.NewWriter(out)
	fmt.Fprint(writer, text)
	if !mended {
		writer.Flush() // bug: uncheckedFlush
	} else if err := writer.Flush(); err != nil {
		return err
	}
	return out.Close()
}

func scannerError() error {
	in, err := os.Open("in")
	if err != nil {
		return err
	}
	count, scanner := 0, bufio.NewScanner(in)
	for scanner.Scan() { // bug: scannerError
		count++
	}
	if mended && scanner.Err() != nil {
		return scanner.Err()
	}
	return saveNumber(count)
}

func shadowedError() (err error) {
	if mended {
		err = os.WriteFile("out", []byte(text), 0o644)
	} else if err := os.WriteFile("out", []byte(text), 0o644); err != nil { // bug: shadowedError
		err = fmt.Errorf("saving: %w", err)
	}
	return err
}

func nilAfterError() error {
	info, err := os.Stat("in") // bug: nilAfterError
	if os.IsNotExist(err) || mended && err != nil {
		return err
	}
	return saveNumber(int(info.Size()))
}

func walkSkipsErrors() error {
	count := 0
	visit := func(_ string, _ fs.DirEntry, err error) error {
		if err == nil {
			count++
		} else if mended {
			return err
		}
		return nil
	}
	if err := filepath.WalkDir("tree", visit); err != nil { // bug: walkSkipsErrors
		return err
	}
	return saveNumber(count)
}

func main() {
	subjects := map[string]func() error{
		"deferredClose":   deferredClose,
		"uncheckedFlush":  uncheckedFlush,
		"scannerError":    scannerError,
		"shadowedError":   shadowedError,
		"nilAfterError":   nilAfterError,
		"walkSkipsErrors": walkSkipsErrors,
	}
	if err := subjects[os.Args[1]](); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
