// Builds and drops binary trees in four goroutines, so that the garbage collector runs.
package main

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"sync"
)

type tree struct{ left, right *tree }

func build(depth int) *tree {
	if depth == 0 {
		return &tree{}
	}
	return &tree{build(depth - 1), build(depth - 1)}
}

func (t *tree) size() int {
	if t.left == nil {
		return 1
	}
	return 1 + t.left.size() + t.right.size()
}

func main() {
	rounds, _ := strconv.Atoi(os.Args[1])
	var group sync.WaitGroup
	sizes := make([]int, 4)
	for index := range sizes {
		group.Add(1)
		go func(index int) {
			defer group.Done()
			for round := 0; round < rounds; round++ {
				sizes[index] += build(13).size()
			}
		}(index)
	}
	group.Wait()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	fmt.Println(sizes, "collected:", memory.NumGC > 0)
}
